#ifndef SHIPLAP_TOOLS_RUN_DESCRIBE_H
#define SHIPLAP_TOOLS_RUN_DESCRIBE_H

#include <ostream>
#include <string>

namespace shiplap::run {

/// Prints the signature of a module file that the runtime has accepted.
void describe(const std::string &bytes, std::ostream &out);

/// Whether no size of that input depends on a symbol, in such a file.
bool hasFixedShape(const std::string &bytes, size_t input);

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_DESCRIBE_H
