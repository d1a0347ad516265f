if HAVE_TOOLS
include src/tools/run/Makefile.inc
endif
include src/tools/info/Makefile.inc
