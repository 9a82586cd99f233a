"""Conjugate gradients, the trust-region subproblem, backtracking line search and minibatch SGD."""
