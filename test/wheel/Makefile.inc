if HAVE_TESTS
check_SCRIPTS += wheel-agent.so
MOSTLYCLEANFILES += wheel-agent.so
wheel-agent.so: $(srcdir)/test/wheel/agent.cc libbenchmemory.la
	$(AM_V_GEN)$(CXX) $(BENCH_CPPFLAGS) $(AM_CXXFLAGS) $(CXXFLAGS) -O0 -fPIC -shared $< $(LDFLAGS) \
	  .libs/libbenchmemory.a $(UCX_LDFLAGS) -lucp -lucs $(FMT_LIBS) -ldl -o $@
endif
