bin_PROGRAMS += skua_run
skua_run_CPPFLAGS = $(AM_CPPFLAGS) -DSKUA_LIBDIR='"$(libdir)"'
skua_run_LDADD = libprograms.la $(FMT_LIBS)
skua_run_SOURCES = src/tools/run/environment.cc src/tools/run/environment.h src/tools/run/main.cc
dist_man_MANS += docs/man/skua_run.1
