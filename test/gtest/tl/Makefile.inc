check_PROGRAMS += transfer_test
transfer_test_CPPFLAGS = $(TEST_CPPFLAGS)
transfer_test_LDFLAGS = $(TEST_LINK_FLAGS)
transfer_test_LDADD = libbenchmemory.la $(TEST_LIBS)
transfer_test_SOURCES = \
	src/tl/rc/format.cc src/tl/shm/format.cc \
	test/gtest/md/registry/registry_test.cc \
	test/gtest/support/completion.h \
	test/gtest/support/log_capture.h \
	test/gtest/support/sizes.h \
	test/gtest/support/model_hardware.cc test/gtest/support/model_hardware.h \
	test/gtest/tl/formats_test.cc \
	test/gtest/tl/transfer/choice_test.cc test/gtest/tl/transfer/engine_test.cc test/gtest/tl/transfer/model_network.h

check_PROGRAMS += wire_test
wire_test_CPPFLAGS = $(TEST_CPPFLAGS)
wire_test_LDFLAGS = $(TEST_LINK_FLAGS)
wire_test_LDADD = libbenchmemory.la -lucp -luct -lucs -lucm $(GTEST_LIBS)
wire_test_SOURCES = \
	test/gtest/tl/wire/bed.h \
	test/gtest/tl/wire/drivers_test.cc \
	test/gtest/tl/wire/lanes_test.cc \
	test/gtest/tl/wire/main.cc \
	test/gtest/tl/wire/flush_test.cc \
	test/gtest/tl/wire/freeing_test.cc \
	test/gtest/tl/wire/one_sided_test.cc \
	test/gtest/tl/wire/peers_test.cc \
	test/gtest/tl/wire/rank.cc test/gtest/tl/wire/rank.h \
	test/gtest/tl/wire/remote_rank.cc test/gtest/tl/wire/remote_rank.h \
	test/gtest/tl/wire/scale_test.cc \
	test/gtest/tl/wire/transport_test.cc \
	test/gtest/tl/wire/uct_pair.h \
	test/gtest/tl/wire/uct_side.cc test/gtest/tl/wire/uct_side.h

check_PROGRAMS += model_test
model_test_CPPFLAGS = $(TEST_CPPFLAGS)
model_test_LDFLAGS = $(TEST_LINK_FLAGS)
model_test_LDADD = libbenchmemory.la -lucp -lucs -lgtest_main $(GTEST_LIBS)
model_test_SOURCES = \
	test/gtest/tl/model/actor.cc test/gtest/tl/model/actor.h \
	test/gtest/tl/model/judge.cc test/gtest/tl/model/judge.h \
	test/gtest/tl/model/model_test.cc \
	test/gtest/tl/model/operation.h \
	test/gtest/tl/model/script.cc test/gtest/tl/model/script.h \
	test/gtest/tl/wire/rank.cc

check_PROGRAMS += rc_test
rc_test_CPPFLAGS = $(TEST_CPPFLAGS)
rc_test_LDFLAGS = $(TEST_LINK_FLAGS)
rc_test_LDADD = libbenchmemory.la -lucp -luct -lucs -lgtest_main $(GTEST_LIBS)
rc_test_SOURCES = \
	test/gtest/tl/rc/bed.h \
	test/gtest/tl/rc/data_direct_test.cc \
	test/gtest/tl/rc/faults_test.cc \
	test/gtest/tl/rc/nics_test.cc \
	test/gtest/tl/rc/operations_test.cc \
	test/gtest/tl/rc/rails_test.cc \
	test/gtest/tl/rc/routes_test.cc \
	test/gtest/tl/rc/sites_test.cc \
	test/gtest/tl/wire/rank.cc \
	test/gtest/tl/wire/uct_side.cc

check_PROGRAMS += confine
confine_SOURCES = test/confine.cc
