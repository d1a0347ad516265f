# rpmbuild -tb skua-VERSION.tar.gz [--define 'ucx_prefix DIR'] [--define 'cuda_prefix DIR'] [--without rocm] ...
%bcond_without cuda
%bcond_without rocm
%bcond_without verbs
%bcond_with werror

Name:           skua
Version:        0.1.0
Release:        1%{?dist}
Summary:        CUDA and ROCm transports for UCX
License:        BSD-3-Clause
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

BuildRequires:  gcc-c++ make pkgconfig(fmt) pkgconfig(zlib) cli11-devel json-devel
%if %{undefined ucx_prefix}
BuildRequires:  ucx-devel >= 1.18
Requires:       ucx >= 1.18
Requires:       ucx < 1.23
%else
# No package provides the libraries of a UCX that was installed by hand.
%global __requires_exclude ^libuc[mpst]\\.so
%endif
%if %{with verbs}
BuildRequires:  pkgconfig(libibverbs)
%endif
%if %{with rocm} && %{undefined rocm_prefix}
BuildRequires:  rocm-runtime-devel rocm-hip-devel
%endif

%description
A plugin for an unmodified UCX that moves NVIDIA and AMD GPU buffers by
zero-copy RDMA where that works, and through host memory where it does not.
It opens the GPU drivers at run time, so one package serves every node.

%package devel
Summary:        The C interface of skua
Requires:       %{name}%{?_isa} = %{version}-%{release}

%description devel
The header and the pkg-config file of libskua, for MPI implementers.

%prep
%setup -q

%build
%global _configure ../configure
mkdir build
cd build
%configure --disable-tests %{?with_werror:--enable-werror} %{?ucx_prefix:--with-ucx=%{ucx_prefix}} \
    --with-cuda=%[%{with cuda} ? "%{?cuda_prefix}%{!?cuda_prefix:yes}" : "no"] \
    --with-rocm=%[%{with rocm} ? "%{?rocm_prefix}%{!?rocm_prefix:yes}" : "no"] \
    --with-verbs=%[%{with verbs} ? "yes" : "no"]
%make_build

%install
%make_install -C build

%files
%license LICENSE
%doc docs/*.md
%{_bindir}/skua_*
%{_libdir}/libskua.so.0*
%{_libdir}/skua/
%{_mandir}/man1/skua_*.1*

%files devel
%{_includedir}/skua.h
%{_libdir}/libskua.so
%{_libdir}/pkgconfig/skua.pc
