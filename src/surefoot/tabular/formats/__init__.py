"""File formats of finite models and policies. Each model reader returns `ModelArguments`."""
