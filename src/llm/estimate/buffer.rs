//! Request bodies in memory, within a budget that one tenant cannot use up.

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::llm::error::Refusal;
use crate::name::{Name, NameMap};

#[derive(Clone, Copy, Debug)]
pub(super) struct SizeLimits {
    pub(super) body: usize,
    pub(super) total: usize,
}

/// The bytes that all bodies hold.
#[derive(Clone, Default)]
pub(super) struct Ledger(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    total: usize,
    /// Only tenants that hold some.
    by_tenant: NameMap<usize>,
}

impl Ledger {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One body. Its room is claimed as it arrives, so that announcing a large one takes none, and is
/// given back when the last copy of its bytes is dropped.
pub(super) struct Buffer {
    data: Vec<u8>,
    claimed: usize,
    tenant: Name,
    ledger: Ledger,
}

impl Buffer {
    pub(super) fn new(tenant: Name, ledger: Ledger) -> Self {
        Self { data: Vec::new(), claimed: 0, tenant, ledger }
    }

    /// `left` is what the body says is still to come after `chunk`.
    pub(super) fn push(
        &mut self,
        chunk: impl Buf,
        left: SizeHint,
        limits: SizeLimits,
    ) -> Result<(), Refusal> {
        let needed = self.data.len().saturating_add(chunk.remaining());
        let size_with = |left: u64| needed.saturating_add(left.try_into().unwrap_or(usize::MAX));
        let limit = limits.body.min(limits.total);
        if size_with(left.lower()) > limit {
            return Err(Refusal::TooLarge { limit });
        }
        if needed > self.claimed {
            let most = left.upper().map_or(limit, size_with).min(limit);
            self.claim(self.claimed.saturating_mul(2).clamp(needed, most), limits.total)?;
            self.data.reserve_exact(self.claimed - self.data.len());
        }
        self.data.put(chunk);
        Ok(())
    }

    /// A tenant whose other bodies hold more than would be left free gets no more. So one tenant
    /// fills about half, two fill two thirds, and there is room for the first request of the next.
    fn claim(&mut self, size: usize, total: usize) -> Result<(), Refusal> {
        let (mut held, more) = (self.ledger.held(), size - self.claimed);
        let by_its_others = held.by_tenant.get(&self.tenant).map_or(0, |all| all - self.claimed);
        let free = total.checked_sub(held.total.saturating_add(more));
        if free.is_none_or(|free| by_its_others > free) {
            return Err(Refusal::BufferFull);
        }
        held.total += more;
        *held.by_tenant.entry(self.tenant.clone()).or_default() += more;
        self.claimed = size;
        Ok(())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut held = self.ledger.held();
        held.total -= self.claimed;
        match held.by_tenant.get_mut(&self.tenant) {
            Some(all) if *all > self.claimed => *all -= self.claimed,
            _ => _ = held.by_tenant.remove(&self.tenant),
        }
    }
}

/// A request's body, as an [`EstimateLayer`](super::EstimateLayer) read it: the same bytes and trailers.
pub struct BufferedBody {
    data: Bytes,
    trailers: Option<HeaderMap>,
}

impl BufferedBody {
    pub(super) fn new(buffer: Buffer, trailers: Option<HeaderMap>) -> Self {
        Self { data: Bytes::from_owner(buffer), trailers }
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let data = Some(std::mem::take(&mut self.data)).filter(|data| !data.is_empty());
        Poll::Ready(
            data.map(Frame::data).or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok),
        )
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.data.len() as u64)
    }
}

impl fmt::Debug for BufferedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferedBody").field("len", &self.data.len()).finish_non_exhaustive()
    }
}
