"""The version, apart from the package's root so that any module can import it without a circle."""

__version__ = "0.1.0"
