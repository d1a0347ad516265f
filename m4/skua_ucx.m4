# Finds UCX, by --with-ucx or pkg-config.
AC_DEFUN([SKUA_CHECK_UCX], [
AC_ARG_WITH([ucx], [AS_HELP_STRING([--with-ucx=DIR], [UCX's prefix (default: ask pkg-config)])])
SKUA_ABSOLUTE_PREFIX([ucx])
AS_CASE([$with_ucx],
  [no], [AC_MSG_ERROR([skua is a plugin of UCX and cannot be built without it])],
  [""|yes], [PKG_CHECK_EXISTS([ucx], [], [AC_MSG_ERROR([pkg-config knows no UCX; pass --with-ucx=DIR])])
             ucx_includedir=$($PKG_CONFIG --variable=includedir ucx)
             ucx_libdir=$($PKG_CONFIG --variable=libdir ucx)],
  [ucx_includedir=$with_ucx/include
   for ucx_libdir in "$with_ucx/lib64" "$with_ucx/lib/$host_cpu-linux-gnu" "$with_ucx/lib"; do
     test ! -e "$ucx_libdir/libucp.so" || break
   done])
AS_IF([test ! -e "$ucx_includedir/uct/api/version.h"], [AC_MSG_ERROR([no UCX headers in $ucx_includedir])])
AS_IF([test ! -e "$ucx_libdir/libucp.so"], [AC_MSG_ERROR([no libucp.so in $ucx_libdir])])
ucx_version=$(sed -n 's/^#define UCT_VERNO_STRING *"\(@<:@0-9.@:>@*\).*/\1/p' "$ucx_includedir/uct/api/version.h")
AS_CASE([$ucx_version], [1.18.*|1.19.*|1.20.*|1.21.*|1.22.*], [],
  [AC_MSG_ERROR([found UCX $ucx_version; skua knows the private ABI of 1.18 to 1.22])])
AS_IF([test "$ucx_includedir" != /usr/include], [UCX_CPPFLAGS="-isystem $ucx_includedir"])
AS_CASE([$ucx_libdir], [/usr/lib|/usr/lib64|/usr/lib/*-linux-gnu], [], [UCX_LDFLAGS="-L$ucx_libdir -Wl,-rpath,$ucx_libdir"])
AC_SUBST([UCX_CPPFLAGS])
AC_SUBST([UCX_LDFLAGS])
AC_SUBST([ucx_libdir])
AC_SUBST([ucx_version])
])

# Finds rdma-core, preferring the copy that lies beside UCX.
AC_DEFUN([SKUA_CHECK_VERBS], [
AC_ARG_WITH([verbs], [AS_HELP_STRING([--with-verbs@<:@=DIR@:>@], [build skua_rc with this rdma-core (default: if found)])])
SKUA_ABSOLUTE_PREFIX([verbs])
have_verbs="no (disabled)"
AS_IF([test "$with_verbs" != no], [
  VERBS_LIBS=-libverbs
  AS_CASE([$with_verbs], [""|yes|/usr], [],
    [VERBS_CPPFLAGS="-isystem $with_verbs/include"
     verbs_libdir=$with_verbs/lib64
     test -e "$verbs_libdir/libibverbs.so" || verbs_libdir=$with_verbs/lib
     VERBS_LIBS="-L$verbs_libdir -Wl,-rpath,$verbs_libdir -libverbs"])
  skua_saved_CPPFLAGS=$CPPFLAGS
  CPPFLAGS="$VERBS_CPPFLAGS $UCX_CPPFLAGS $CPPFLAGS"
  AC_CHECK_DECL([ibv_reg_dmabuf_mr], [have_verbs=yes], [have_verbs="no (rdma-core 34 or later not found)"],
    [[#include <infiniband/verbs.h>]])
  CPPFLAGS=$skua_saved_CPPFLAGS
  AS_IF([test -n "$with_verbs" && test "$have_verbs" != yes], [AC_MSG_ERROR([--with-verbs: $have_verbs])])])
AS_IF([test "$have_verbs" = yes], [AC_DEFINE([HAVE_VERBS], [1], [skua_rc is built])], [VERBS_LIBS=])
AM_CONDITIONAL([HAVE_VERBS], [test "$have_verbs" = yes])
AC_SUBST([VERBS_CPPFLAGS])
AC_SUBST([VERBS_LIBS])
])
