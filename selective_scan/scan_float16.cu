#include "selective_scan/scan_launch.cuh"

template struct pk::scan::ScanFor<pk::Half>;
