"""Windows of signals, such as EEG."""
