# SKUA_MISSING_NAMES(sources, pattern, header, flags)
# Sets skua_missing to the first names of that pattern that the sources use and the header lacks. What they use
# only under a test of the header's version does not count.
AC_DEFUN([SKUA_MISSING_NAMES], [
echo "#include <$3>" >conftest.cpp
$CXXCPP $4 $CPPFLAGS -dD conftest.cpp 2>&AS_MESSAGE_LOG_FD | grep -owE '$2' | sort -u >conftest.known
skua_missing=$(sed -e '/^@%:@if .*_VERSION/,/^@%:@endif/d' -e 's/"@<:@^"@:>@*"//g' -e 's|//.*||' $1 |
  grep -owE '$2' | sort -u | grep -vxFf conftest.known | sed 3q | paste -sd ' ')
rm -f conftest.cpp conftest.known
])

# SKUA_CHECK_HEADERS_OF(option, VARIABLE, header, usual prefix, description)
# Only headers are needed: vendor libraries are opened at run time.
AC_DEFUN([SKUA_CHECK_HEADERS_OF], [
AC_REQUIRE([AC_PROG_CXXCPP])
AC_ARG_WITH([$1], [AS_HELP_STRING([--with-$1@<:@=DIR@:>@], [build skua_$1 with the headers of this $5 (default: if found)])])
SKUA_ABSOLUTE_PREFIX([$1])
AC_MSG_CHECKING([for $3])
have_$1="no ($3 not found; name its prefix with --with-$1=DIR)"
AS_CASE([$with_$1],
  [no], [skua_prefixes= have_$1="no (disabled)"],
  [""|yes], [skua_prefixes="$4 /usr"],
  [skua_prefixes=$with_$1])
for skua_prefix in $skua_prefixes; do
  for skua_dir in "$skua_prefix/include" "$skua_prefix"/targets/*/include; do
    test -e "$skua_dir/$3" || continue
    skua_flags="-isystem $skua_dir"
    test "$skua_dir" != /usr/include || skua_flags=
    SKUA_MISSING_NAMES(["$srcdir"/src/md/$1/*.h "$srcdir"/src/md/$1/*.cc], SKUA_NAMES_OF_$2, [$3], [$skua_flags])
    AS_IF([test -z "$skua_missing"], [have_$1=yes $2_CPPFLAGS=$skua_flags; break 2])
    have_$1="no ($skua_dir/$3 is too old: it lacks $skua_missing; name a newer $5 with --with-$1=DIR)"
  done
done
AC_MSG_RESULT([$have_$1])
AS_IF([test "$have_$1" = yes], [AC_DEFINE([HAVE_$2], [1], [skua_$1 is built])],
      [test -n "$with_$1" && test "$with_$1" != no], [AC_MSG_ERROR([--with-$1: $have_$1])])
AM_CONDITIONAL([HAVE_$2], [test "$have_$1" = yes])
AC_SUBST([$2_CPPFLAGS])
])
m4_define([SKUA_NAMES_OF_CUDA], [[(cu@<:@A-Z@:>@|CU_|CU@<:@a-z@:>@|CUDA_ERROR_)\w+]])
m4_define([SKUA_NAMES_OF_ROCM], [[(hsa|HSA)_\w+]])

# The benchmark allocates through HIP, as applications do.
AC_DEFUN([SKUA_CHECK_HIP], [
HIP_CPPFLAGS="$ROCM_CPPFLAGS -D__HIP_PLATFORM_AMD__"
skua_saved_CPPFLAGS=$CPPFLAGS
CPPFLAGS="$HIP_CPPFLAGS $CPPFLAGS"
AC_CHECK_HEADER([hip/hip_runtime_api.h], [have_hip=yes; AC_DEFINE([HAVE_HIP], [1], [HIP's headers are there])], [], [ ])
CPPFLAGS=$skua_saved_CPPFLAGS
AM_CONDITIONAL([HAVE_HIP], [test "$have_hip" = yes])
AC_SUBST([HIP_CPPFLAGS])
SKUA_CHECK_KFD
])

AC_DEFUN([SKUA_CHECK_KFD], [
AC_ARG_WITH([kfd-headers], [AS_HELP_STRING([--with-kfd-headers=DIR],
  [build the test bed's stand-in for /dev/kfd, with the headers that contrib/deps puts there])])
SKUA_ABSOLUTE_PREFIX([kfd_headers])
AS_IF([test -d "$with_kfd_headers"],
  [KFD_CPPFLAGS="-isystem $with_kfd_headers/include -isystem $with_kfd_headers/include/libdrm"])
AM_CONDITIONAL([HAVE_KFD], [test -n "$KFD_CPPFLAGS"])
AC_SUBST([KFD_CPPFLAGS])
])
