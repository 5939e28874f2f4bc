"""The fast forms of convolution, pooling and dense layers."""
