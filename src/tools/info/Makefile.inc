EXTRA_DIST += docs/containers.md docs/snapshots.md docs/troubleshooting.md

if HAVE_TOOLS
bin_PROGRAMS += skua_info
dist_man_MANS += docs/man/skua_info.1
skua_info_LDFLAGS = $(AM_LDFLAGS) -Wl,-rpath,'$$ORIGIN/../lib/skua'
skua_info_LDADD = libprograms.la libskuacore.la libskualoader.la -lucp $(CORE_LIBS) $(ZLIB_LIBS) -ldl
skua_info_SOURCES = \
	src/tools/info/anonymiser.cc src/tools/info/anonymiser.h \
	src/tools/info/answers.h \
	src/tools/info/child.cc src/tools/info/child.h \
	src/tools/info/inquiry.cc src/tools/info/inquiry.h \
	src/tools/info/loopback.h \
	src/tools/info/main.cc \
	src/tools/info/manifest.cc src/tools/info/manifest.h \
	src/tools/info/render.h src/tools/info/render_json.cc src/tools/info/render_text.cc \
	src/tools/info/report.cc src/tools/info/report.h src/tools/info/report_gpus.cc src/tools/info/report_ucx.cc \
	src/tools/info/report_intra_node.cc \
	src/tools/info/snapshot.cc src/tools/info/snapshot.h \
	src/tools/info/survey.cc src/tools/info/survey.h \
	src/tools/info/text_tables.cc src/tools/info/text_tables.h \
	src/tools/info/trial_buffer.cc src/tools/info/trial_staged.cc src/tools/info/trial_zero_copy.cc \
	src/tools/info/trial_intra_node.cc src/tools/info/trials.h \
	src/tools/info/ucp_end.cc src/tools/info/ucp_end.h \
	src/tools/info/ucx_list.cc src/tools/info/ucx_list.h \
	src/tools/info/ucx_side.cc src/tools/info/ucx_side.h
if HAVE_VERBS
skua_info_SOURCES += src/tools/info/loopback.cc
else
skua_info_SOURCES += src/tools/info/loopback_absent.cc
endif

# The JSON and command-line libraries take long to optimise, and gain nothing by it here.
src/tools/info/main.o src/tools/info/manifest.o src/tools/info/render_json.o: CXXFLAGS += -O0 -U_FORTIFY_SOURCE
endif
