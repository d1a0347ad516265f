libskuacore_la_SOURCES += \
	src/base/host/gid.cc src/base/host/gid.h \
	src/base/host/kernel.cc src/base/host/kernel.h src/base/host/kernel_parsers.cc \
	src/base/host/machine.cc src/base/host/machine.h \
	src/base/host/pci.cc src/base/host/pci.h \
	src/base/host/root.cc src/base/host/root.h \
	src/base/host/text.cc src/base/host/text.h
