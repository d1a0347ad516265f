include src/tl/copy/Makefile.inc
