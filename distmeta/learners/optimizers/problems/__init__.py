"""What a learned optimizer is trained and tested on."""
