//! What a response says about the backend's health.

use http::{HeaderMap, HeaderName, StatusCode};

/// What a response tells a controller. See [`classify`](super::HttpAdmissionLayer::classify).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResponseKind {
    /// The work was done, so its latency shows how busy the backend is.
    Answer,
    /// The backend timed out, or had no room. It is as if [`Meter::overloaded`](crate::Meter::overloaded) were called.
    Overload,
    /// The backend failed. It counts as late if it took long, and otherwise not at all.
    Error,
    /// It says nothing about the backend, as when the request was at fault.
    Ignored,
}

impl ResponseKind {
    /// The default rule. A `grpc-status` header, if there is one, decides in place of the status.
    ///
    /// | Kind | HTTP | gRPC |
    /// |---|---|---|
    /// | `Overload` | 503, 504, 529 | `DEADLINE_EXCEEDED`, `RESOURCE_EXHAUSTED`, `UNAVAILABLE` |
    /// | `Error` | Other 5xx | `UNKNOWN`, `ABORTED`, `INTERNAL`, `DATA_LOSS` |
    /// | `Ignored` | 4xx | Other errors |
    /// | `Answer` | The rest | `OK` |
    pub fn of(status: StatusCode, headers: &HeaderMap) -> Self {
        static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
        match (headers.get(&GRPC_STATUS).map(|code| code.as_bytes()), status.as_u16()) {
            (Some(b"4" | b"8" | b"14"), _) | (None, 503 | 504 | 529) => Self::Overload,
            (Some(b"2" | b"10" | b"13" | b"15"), _) | (None, 500..) => Self::Error,
            (Some(b"0"), _) | (None, ..400) => Self::Answer,
            _ => Self::Ignored,
        }
    }

    /// How it ends the request's latency, unless that runs on until the first frame.
    pub(super) fn ending(self) -> Option<crate::adaptive::Ending> {
        use crate::adaptive::Ending;
        match self {
            Self::Answer => None,
            Self::Overload => Some(Ending::Overloaded),
            Self::Error => Some(Ending::Failed),
            Self::Ignored => Some(Ending::Void),
        }
    }
}
