AC_DEFUN([SKUA_CHECK_CXX20], [
AC_CACHE_CHECK([whether $CXX knows C++20], [skua_cv_cxx20], [
  skua_saved_CXXFLAGS=$CXXFLAGS
  CXXFLAGS="-std=c++20 $CXXFLAGS"
  AC_COMPILE_IFELSE([AC_LANG_SOURCE([[#include <version>
    static_assert(__cpp_lib_span && __cpp_lib_atomic_ref && __cpp_lib_to_chars);]])],
    [skua_cv_cxx20=yes], [skua_cv_cxx20=no])
  CXXFLAGS=$skua_saved_CXXFLAGS])
AS_IF([test "$skua_cv_cxx20" != yes], [AC_MSG_ERROR([$CXX lacks parts of C++20; set CXX to g++ 12 or later])])
])

# SKUA_ABSOLUTE_PREFIX(option): the folder goes into run-time search paths, and into builds elsewhere.
AC_DEFUN([SKUA_ABSOLUTE_PREFIX], [
AS_CASE([$with_$1], [""|yes|no], [],
  [AS_IF([test -d "$with_$1"], [with_$1=$(cd "$with_$1" && pwd)], [AC_MSG_ERROR([--with-$1: $with_$1 is no folder])])])
])

# skua_info, skua_run and skua_perftest.
AC_DEFUN([SKUA_CHECK_TOOLS], [
AC_ARG_ENABLE([tools], [AS_HELP_STRING([--disable-tools], [build the libraries only])])
have_tools="no (disabled)"
AS_IF([test "$enable_tools" != no], [
  have_tools=yes
  for skua_header in nlohmann/json.hpp CLI/CLI.hpp; do
    AC_MSG_CHECKING([for $skua_header])
    AC_PREPROC_IFELSE([AC_LANG_SOURCE([[#include <$skua_header>]])], [AC_MSG_RESULT([yes])],
      [AC_MSG_ERROR([the programs need $skua_header; install it or pass --disable-tools])])
  done])
AM_CONDITIONAL([HAVE_TOOLS], [test "$have_tools" = yes])
])

# The simulated drivers, the tests and the microbenchmarks.
AC_DEFUN([SKUA_CHECK_TESTS], [
AC_ARG_ENABLE([tests], [AS_HELP_STRING([--disable-tests], [leave out the test bed (default: built if its libraries are found)])])
have_tests="no (disabled)"
AS_IF([test "$enable_tests" != no], [
  have_tests="no (needs GoogleTest, RapidCheck, Google Benchmark, verbs and the CUDA, HSA and HIP headers)"
  AS_IF([test "$have_cuda$have_rocm$have_hip$have_verbs" = yesyesyesyes], [
    PKG_CHECK_MODULES([GTEST], [gtest gmock], [
      PKG_CHECK_MODULES([BENCHMARK], [benchmark], [
        AC_PREPROC_IFELSE([AC_LANG_SOURCE([[#include <rapidcheck.h>]])], [have_tests=yes])], [:])], [:])])
  AS_IF([test "$enable_tests" = yes && test "$have_tests" != yes], [AC_MSG_ERROR([--enable-tests: $have_tests])])])
AM_CONDITIONAL([HAVE_TESTS], [test "$have_tests" = yes])
AM_CONDITIONAL([HAVE_SIM], [test "$enable_tests" != no && test "$have_cuda$have_rocm$have_hip$have_verbs" = yesyesyesyes])
])
