"""What every package needs: errors, options, sizes, index types and writing a file whole."""
