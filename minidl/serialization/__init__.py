"""Model files, run directories, and the migrations of their earlier formats."""
