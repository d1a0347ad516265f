AC_PREREQ([2.69])
AC_INIT([skua], [0.1.0])
AC_CONFIG_SRCDIR([src/base/result.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

: "${CXXFLAGS=-O2 -g1}"
AC_PROG_CC
AC_PROG_CXX
AC_LANG([C++])
LT_INIT([disable-static pic-only])
PKG_PROG_PKG_CONFIG
SKUA_CHECK_CXX20

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AS_IF([test "$enable_werror" = yes], [AC_SUBST([WERROR], [-Werror])])

SKUA_CHECK_UCX
SKUA_CHECK_VERBS
SKUA_CHECK_HEADERS_OF([cuda], [CUDA], [cuda.h], [/usr/local/cuda], [CUDA toolkit])
SKUA_CHECK_HEADERS_OF([rocm], [ROCM], [hsa/hsa_ext_amd.h], [/opt/rocm], [ROCm (HSA runtime)])
SKUA_CHECK_HIP
PKG_CHECK_MODULES([FMT], [fmt >= 8])
dnl Newer releases have moved fmt::format out of fmt/core.h. With older ones, that header compiles much faster.
PKG_CHECK_EXISTS([fmt >= 11], [FMT_CFLAGS="$FMT_CFLAGS -include fmt/format.h"])
PKG_CHECK_MODULES([ZLIB], [zlib])
SKUA_CHECK_TOOLS
SKUA_CHECK_TESTS

dnl `make distcheck` looks where this build did.
AC_SUBST([FOUND_WITH])
for skua_option in ucx verbs cuda rocm; do
  AS_VAR_COPY([skua_value], [with_$skua_option])
  AS_IF([test -n "$skua_value"], [FOUND_WITH="$FOUND_WITH --with-$skua_option='$skua_value'"])
done

AC_CONFIG_FILES([Makefile])
AC_OUTPUT

AC_MSG_NOTICE([
skua $PACKAGE_VERSION will be built for UCX $ucx_version ($ucx_libdir):
  skua_cuda    $have_cuda
  skua_rocm    $have_rocm
  skua_rc      $have_verbs
  skua_shm     yes
  programs     $have_tools
  tests        $have_tests
  prefix       $prefix])
