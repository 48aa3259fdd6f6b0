# The C library, installed and used as its users do.
apt_install pkg-config
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
crates/capi/install "$prefix" dev
read -ra flags <<<"$(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs polygemm)"
c++ -Wall -Wextra -Werror -fsyntax-only -x c++ "$prefix/include/polygemm.h"
for example in crates/capi/examples/*.c; do
    cc -std=c99 -pedantic -Wall -Wextra -Werror "$example" "${flags[@]}" -o "$prefix/example"
    LD_LIBRARY_PATH=$prefix/lib "$prefix/example"
done
