if HAVE_TOOLS
include src/tools/programs/Makefile.inc
include src/tools/run/Makefile.inc
endif
include src/tools/info/Makefile.inc
