noinst_LTLIBRARIES += libprograms.la
libprograms_la_SOURCES = src/tools/programs/find_ucx.cc src/tools/programs/find_ucx.h src/base/ucx/instance.cc
libprograms_la_LIBADD = $(FMT_LIBS) -ldl
