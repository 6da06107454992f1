#include "core/error.h"
#include "core/os/launcher.h"
#include "dist/transport.h"

namespace lathe {

std::unique_ptr<Transport> open_mpi() {
  fail_input(
      "{} ranks were started, but this Lathe was built without MPI. Install Open MPI and build it again.",
      launched_ranks());
}

}  // namespace lathe
