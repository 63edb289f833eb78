#include "selective_scan/scan_launch.cuh"

#if PK_NEWEST_SM >= 80
template struct pk::scan::ScanFor<pk::BFloat16>;
#endif
