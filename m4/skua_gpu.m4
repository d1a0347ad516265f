# SKUA_CHECK_HEADERS_OF(option, VARIABLE, header, usual prefix, description)
# Only headers are needed: vendor libraries are opened at run time.
AC_DEFUN([SKUA_CHECK_HEADERS_OF], [
AC_ARG_WITH([$1], [AS_HELP_STRING([--with-$1@<:@=DIR@:>@], [build skua_$1 with the headers of this $5 (default: if found)])])
SKUA_ABSOLUTE_PREFIX([$1])
AC_MSG_CHECKING([for $3])
have_$1="no ($3 not found)"
AS_CASE([$with_$1],
  [no], [skua_prefixes= have_$1="no (disabled)"],
  [""|yes], [skua_prefixes="$4 /usr"],
  [skua_prefixes=$with_$1])
for skua_prefix in $skua_prefixes; do
  for skua_dir in "$skua_prefix/include" "$skua_prefix"/targets/*/include; do
    AS_IF([test -e "$skua_dir/$3"], [
      have_$1=yes
      test "$skua_dir" = /usr/include || $2_CPPFLAGS="-isystem $skua_dir"
      break 2])
  done
done
AC_MSG_RESULT([$have_$1])
AS_IF([test "$have_$1" = yes], [AC_DEFINE([HAVE_$2], [1], [skua_$1 is built])],
      [test -n "$with_$1" && test "$with_$1" != no], [AC_MSG_ERROR([--with-$1: $have_$1])])
AM_CONDITIONAL([HAVE_$2], [test "$have_$1" = yes])
AC_SUBST([$2_CPPFLAGS])
])

# The benchmark allocates through HIP, as applications do.
AC_DEFUN([SKUA_CHECK_HIP], [
HIP_CPPFLAGS="$ROCM_CPPFLAGS -D__HIP_PLATFORM_AMD__"
skua_saved_CPPFLAGS=$CPPFLAGS
CPPFLAGS="$HIP_CPPFLAGS $CPPFLAGS"
AC_CHECK_HEADER([hip/hip_runtime_api.h], [have_hip=yes; AC_DEFINE([HAVE_HIP], [1], [HIP's headers are there])], [], [ ])
CPPFLAGS=$skua_saved_CPPFLAGS
AM_CONDITIONAL([HAVE_HIP], [test "$have_hip" = yes])
AC_SUBST([HIP_CPPFLAGS])
])
