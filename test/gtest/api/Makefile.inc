check_PROGRAMS += api_test
api_test_CPPFLAGS = $(TEST_CPPFLAGS)
api_test_LDFLAGS = $(TEST_LINK_FLAGS)
api_test_LDADD = libskua.la libskuacore.la libbenchmemory.la -lucp -lucs -lgtest_main $(GTEST_LIBS) -ldl
api_test_SOURCES = test/gtest/api/api_test.cc
