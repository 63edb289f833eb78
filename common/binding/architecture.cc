// Compiled for each link, so that no binding depends on the architectures.
namespace pk::binding {

int newest_architecture() { return PK_NEWEST_SM; }

}  // namespace pk::binding
