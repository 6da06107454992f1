#include "server/api_error.h"

#include "core/progress.h"

namespace lathe::server {

ApiError as_api_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ApiError& error) {
    return error;
  } catch (const InputError& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    warn(error.what());
    return {500, error.what()};
  }
}

}  // namespace lathe::server
