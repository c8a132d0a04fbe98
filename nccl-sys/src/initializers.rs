//! The C initializer macros, which bindgen cannot translate.

use std::ptr;

use crate::device::v2_32;
use crate::{NCCL_CONFIG_UNDEF_INT, NCCL_UNDEF_FLOAT, NCCL_VERSION_CODE};

impl crate::ncclConfig_t {
    /// A config that leaves every choice to NCCL.
    #[doc(alias = "NCCL_CONFIG_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: NCCL_VERSION_CODE as _,
            blocking: NCCL_CONFIG_UNDEF_INT,
            cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
            minCTAs: NCCL_CONFIG_UNDEF_INT,
            maxCTAs: NCCL_CONFIG_UNDEF_INT,
            netName: ptr::null(),
            splitShare: NCCL_CONFIG_UNDEF_INT,
            trafficClass: NCCL_CONFIG_UNDEF_INT,
            commName: ptr::null(),
            collnetEnable: NCCL_CONFIG_UNDEF_INT,
            CTAPolicy: NCCL_CONFIG_UNDEF_INT,
            shrinkShare: NCCL_CONFIG_UNDEF_INT,
            nvlsCTAs: NCCL_CONFIG_UNDEF_INT,
            nChannelsPerNetPeer: NCCL_CONFIG_UNDEF_INT,
            nvlinkCentricSched: NCCL_CONFIG_UNDEF_INT,
        }
    }
}

impl crate::ncclSimInfo_t {
    /// An estimate for `ncclGroupSimulateEnd` to fill in.
    #[doc(alias = "NCCL_SIM_INFO_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0x7468_5283,
            version: NCCL_VERSION_CODE as _,
            estimatedTime: NCCL_UNDEF_FLOAT as _,
        }
    }
}

impl crate::ncclDevCommRequirements {
    /// Requirements that ask for nothing. NCCL 2.28 has no macro for this: it is all zeros.
    pub fn initializer() -> Self {
        Self::default()
    }
}

impl v2_32::ncclDevCommRequirements {
    /// Requirements that ask for nothing.
    #[doc(alias = "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER")]
    pub fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: v2_32::NCCL_API_MAGIC as _,
            version: v2_32::NCCL_VERSION_CODE as _,
            ginContextCount: 4,
            ginTrafficClass: NCCL_CONFIG_UNDEF_INT,
            ginStrongSignalsRequired: true,
            ginVaSignalsRequired: true,
            ginCustomStride: 1,
            ..Self::default()
        }
    }
}

impl v2_32::ncclCommProperties {
    /// Properties for `ncclCommQueryProperties` to fill in.
    #[doc(alias = "NCCL_COMM_PROPERTIES_INITIALIZER")]
    pub fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: v2_32::NCCL_API_MAGIC as _,
            version: v2_32::NCCL_VERSION_CODE as _,
            ..Self::default()
        }
    }
}
