"""What single and vector environments share: spaces, arguments and checks."""
