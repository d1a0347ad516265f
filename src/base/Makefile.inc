libskuacore_la_SOURCES += \
	src/base/counters.cc src/base/counters.h \
	src/base/file_descriptor.h \
	src/base/library.cc src/base/library.h \
	src/base/log.cc src/base/log.h \
	src/base/result.cc src/base/result.h \
	src/base/route.h \
	src/base/settings.cc src/base/settings.h
