check_PROGRAMS += host_test
host_test_CPPFLAGS = $(TEST_CPPFLAGS)
host_test_LDFLAGS = $(TEST_LINK_FLAGS)
host_test_LDADD = $(VENDOR_LIBS) $(TEST_LIBS) $(ZLIB_LIBS) -lucp
host_test_SOURCES = test/gtest/base/host/parsers_test.cc test/gtest/base/settings_test.cc \
	test/gtest/base/library_test.cc test/gtest/md/route/route_test.cc

check_LTLIBRARIES += libspill.la
libspill_la_LDFLAGS = -module -avoid-version -rpath /nowhere
libspill_la_SOURCES = test/info/spill.cc

EXTRA_DIST += test/fuzz/kernel_config.cc test/info/snapshot-format-1.tar.gz test/info/snapshot-format-1.json \
	test/info/tree.py \
	test/info/test_files.py test/info/test_hosts.py test/info/test_live.py test/info/trials.sh
