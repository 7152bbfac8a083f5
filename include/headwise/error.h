#pragma once

#include <stdexcept>

namespace headwise {

/// A wrong shape or value. It is thrown before any result is written, and names the argument.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A wrong element type.
class InvalidType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The call's Context asked it to stop. Its results hold unspecified values.
class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("the call was cancelled") {}
};

}  // namespace headwise
