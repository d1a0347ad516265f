libskuacore_la_SOURCES += src/md/runtime.h src/md/vendors.cc src/md/vendors.h
