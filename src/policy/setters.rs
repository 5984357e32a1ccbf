//! The setters that `PolicyBuilder` and `PartitionPolicy` share.

/// For a type with a `settings` field.
macro_rules! settings_methods {
    () => {
        /// Sets how many requests may wait in a partition, over all tenants and classes.
        /// Zero sheds what cannot run at once. Default: 1024.
        pub fn queue_budget(mut self, requests: usize) -> Self {
            self.settings.queue_budget = Some(requests);
            self
        }

        /// Sets how many requests one tenant may have waiting in a partition, over all classes,
        /// profiles and groups. It must be above zero. Default: 64.
        pub fn max_queued_requests_per_tenant(mut self, requests: usize) -> Self {
            self.settings.max_queued_requests_per_tenant = Some(requests);
            self
        }

        /// Sets how long a request may wait. `Duration::MAX` means for ever. Default: 30 s.
        pub fn queue_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.queue_timeout = Some(timeout);
            self
        }

        /// Gives one class its own [`queue_timeout`](Self::queue_timeout).
        pub fn class_queue_timeout(
            mut self,
            class: crate::Class,
            timeout: std::time::Duration,
        ) -> Self {
            self.settings.class_queue_timeout[class] = Some(timeout);
            self
        }

        /// Sets how long a class waits behind higher ones before it is promoted.
        /// `Duration::MAX` means that it never is. Default: 10 s.
        pub fn starvation_threshold(mut self, threshold: std::time::Duration) -> Self {
            self.settings.starvation_threshold = Some(threshold);
            self
        }

        /// Gives one class its own [`starvation_threshold`](Self::starvation_threshold).
        pub fn class_starvation_threshold(
            mut self,
            class: crate::Class,
            threshold: std::time::Duration,
        ) -> Self {
            self.settings.class_starvation_threshold[class] = Some(threshold);
            self
        }

        /// Sets the most that promotions may take, both of dispatches and of the ceiling (though
        /// they may always hold one slot). From 0, which turns promotion off, to 0.5. Default: 0.1.
        pub fn promotion_share(mut self, share: f64) -> Self {
            self.settings.promotion_share = Some(share);
            self
        }

        /// Sets whether a request that finds the queue full may take the place of one with a
        /// weaker claim. Without it, a few busy tenants can lock out the rest. Default: `true`.
        pub fn displacement(mut self, enabled: bool) -> Self {
            self.settings.displacement = Some(enabled);
            self
        }

        /// Sets how many tenants a partition remembers. One with a request waiting or running is
        /// never forgotten, even above this number. Default: 65,536.
        pub fn max_tracked_tenants(mut self, tenants: usize) -> Self {
            self.settings.max_tracked_tenants = Some(tenants);
            self
        }

        /// Sets the ceiling to use while the capacity feed has none. Default: the static capacity.
        pub fn fallback(mut self, fallback: crate::Fallback) -> Self {
            self.settings.fallback = Some(fallback);
            self
        }

        /// Keeps this many slots for one class, even while it does not use them. At a ceiling too
        /// small for all reservations, higher classes get theirs first and one slot stays open to all.
        pub fn reserved_slots(mut self, class: crate::Class, slots: usize) -> Self {
            self.settings.reserved_slots[class] = Some(slots);
            self
        }

        /// As [`reserved_slots`](Self::reserved_slots), for a share of the ceiling from 0 to 1,
        /// rounded down. If both are set, the larger applies.
        pub fn reserved_share(mut self, class: crate::Class, share: f64) -> Self {
            self.settings.reserved_share[class] = Some(share);
            self
        }

        /// Keeps the last free slots for tenants with nothing in flight, so that a quiet tenant
        /// need not wait for another's long requests to end. At most this many requests run out of
        /// turn, so classes and weights still decide the other slots. Default: 0.
        pub fn headroom(mut self, slots: usize) -> Self {
            self.settings.headroom = Some(slots);
            self
        }

        /// Lets a request of this class or higher, which would have to wait, take the slot of a
        /// lower-class request that has not begun its response: the newest of the tenant that is
        /// furthest over its share. That request is refunded and
        /// [revoked](crate::Permit::revoked); work that it started may outlive its slot. Default: `None`.
        pub fn preemption(mut self, class: impl Into<Option<crate::Class>>) -> Self {
            self.settings.preemption = Some(class.into());
            self
        }

        /// [Revokes](crate::Permit::revoked) a request whose response has begun, and has then made
        /// no [progress](crate::Permit::progress) for this long. A request with a
        /// [`SlotGuard`](crate::SlotGuard) is never idle. Default: `Duration::MAX`, never.
        pub fn idle_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.idle_timeout = Some(timeout);
            self
        }

        /// Limits how many requests a partition starts, for all tenants together. The rate is shared by
        /// class and weight, as slots are. Each call adds a rate, and all of them apply. The capacity may
        /// then be left out.
        pub fn request_rate(mut self, rate: crate::Rate) -> Self {
            self.settings.request_rate.push(rate);
            self
        }

        /// As [`request_rate`](Self::request_rate), for the [cost](crate::Ticket::cost) of the requests.
        pub fn cost_rate(mut self, rate: crate::Rate) -> Self {
            self.settings.cost_rate.push(rate);
            self
        }

        /// Sets whether to admit everything at once, and only count what would have waited or been
        /// refused. For trying a policy on real traffic. Default: `false`.
        pub fn observe(mut self, observe: bool) -> Self {
            self.settings.observe = Some(observe);
            self
        }

        /// Sets whether a partition limits the routes that make requests late. It limits nothing without
        /// evidence, apart from pacing a jump in a route's load for a moment. The feed's ceiling and the
        /// capacity still apply to every request, and the capacity may be left out. Default: `false`.
        pub fn adaptive(mut self, enabled: bool) -> Self {
            self.settings.adaptive = Some(enabled);
            self
        }

        /// Sets whether a waiting request is rejected with [`TimedOut`](crate::Reason::TimedOut) once it
        /// could no longer be answered before its client gives up. That deadline is the ticket's
        /// [`timeout`](crate::Ticket::timeout), or the age at which the same tenant's clients have
        /// lately hung up. Default: `false`.
        pub fn deadline_aware(mut self, enabled: bool) -> Self {
            self.settings.deadline_aware = Some(enabled);
            self
        }

        /// Sets whether the layers yield to the runtime before they call the inner service, so that
        /// handlers that never await queue here and not in the runtime. It is skipped while handlers
        /// await soon or are very short. Default: `false`.
        pub fn yield_before_call(mut self, enabled: bool) -> Self {
            self.settings.yield_before_call = Some(enabled);
            self
        }

        /// Sets whether the profiles with requests waiting share slot time equally. Otherwise the
        /// profile with the oldest request goes first. Default: `false`.
        pub fn share_profiles(mut self, enabled: bool) -> Self {
            self.settings.share_profiles = Some(enabled);
            self
        }
    };
}

pub(super) use settings_methods;
