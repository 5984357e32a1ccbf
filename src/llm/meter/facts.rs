//! Where in a response's JSON its usage and its text are, in each API.

/// What a value is, going by its path. Arrays are passed through.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Root,
    /// Anthropic's `message` and the Responses API's `response`, as they come in a stream.
    Wrapper,
    /// A provider's own object, which may hold the usage.
    Extension,
    Usage,
    /// One of the calls of the model that made the response. Anthropic's totals leave some out.
    Step,
    /// OpenAI's breakdown of the input.
    InputDetails,
    /// llama.cpp's, which come even if usage was not asked for.
    Timings,
    Choice,
    /// New output: a string, or an object with some.
    Delta,
    Count(Count),
    /// Of no interest, but a sign of a known API.
    Known,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Count {
    /// OpenAI's input, which includes what was cached.
    Prompt,
    /// Anthropic's leaves out the next two, and that of the Responses API comes without them.
    Input,
    CacheWrite,
    CacheRead,
    /// The cached part of `Prompt` or `Input`.
    Cached,
    Output,
    /// All that rerankers report. Some providers count reasoning only here.
    Total,
    /// These three are sums over the steps.
    StepInput,
    StepCacheRead,
    StepOutput,
    ChoiceIndex,
    TimedCache,
    TimedPrompt,
    TimedOutput,
}

/// No key below is longer.
pub(super) const LONGEST_KEY: usize = "cache_creation_input_tokens".len();

impl Place {
    #[inline]
    pub(super) fn under(self, key: &[u8]) -> Self {
        match (self, key) {
            (Self::Root, b"choices") => Self::Choice,
            (Self::Root, b"message" | b"response") => Self::Wrapper,
            (Self::Root, b"timings") => Self::Timings,
            (Self::Root, b"type" | b"error") => Self::Known,
            (Self::Root | Self::Wrapper | Self::Extension | Self::Choice, b"usage") => Self::Usage,
            (Self::Usage, b"iterations") => Self::Step,
            (Self::Step, b"input_tokens" | b"cache_creation_input_tokens") => {
                Self::Count(Count::StepInput)
            }
            (Self::Step, b"cache_read_input_tokens") => Self::Count(Count::StepCacheRead),
            (Self::Step, b"output_tokens") => Self::Count(Count::StepOutput),
            (Self::Root | Self::Choice, b"delta") | (Self::Choice, b"text") => Self::Delta,
            (
                Self::Delta,
                b"content" | b"reasoning" | b"reasoning_content" | b"refusal" | b"tool_calls"
                | b"function" | b"arguments" | b"text" | b"thinking" | b"partial_json",
            ) => Self::Delta,
            (Self::Choice, b"index") => Self::Count(Count::ChoiceIndex),
            (Self::Usage, b"prompt_tokens") => Self::Count(Count::Prompt),
            (Self::Usage, b"input_tokens") => Self::Count(Count::Input),
            (Self::Usage, b"total_tokens") => Self::Count(Count::Total),
            (Self::Usage, b"prompt_tokens_details" | b"input_tokens_details") => Self::InputDetails,
            (Self::InputDetails, b"cached_tokens") => Self::Count(Count::Cached),
            (Self::Usage, b"cache_creation_input_tokens") => Self::Count(Count::CacheWrite),
            (Self::Usage, b"cache_read_input_tokens") => Self::Count(Count::CacheRead),
            (Self::Usage, b"completion_tokens" | b"output_tokens") => Self::Count(Count::Output),
            (Self::Timings, b"cache_n") => Self::Count(Count::TimedCache),
            (Self::Timings, b"prompt_n") => Self::Count(Count::TimedPrompt),
            (Self::Timings, b"predicted_n") => Self::Count(Count::TimedOutput),
            // The client wrote this one.
            (Self::Root, b"metadata") => Self::Other,
            (Self::Root, _) => Self::Extension,
            _ => Self::Other,
        }
    }
}

/// The figures that an engine has reported.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts([Option<u64>; Count::TimedOutput as usize + 1]);

impl Counts {
    pub(super) fn set(&mut self, count: Count, value: u64) {
        self.0[count as usize] = Some(value);
    }

    /// Takes in a number whose digits so far have gone from `before` to `value`. Where a document has a
    /// figure twice, the larger counts.
    pub(super) fn read(&mut self, count: Count, before: u64, value: u64) {
        let known = self.get(count).unwrap_or(0);
        let is_sum = matches!(count, Count::StepInput | Count::StepCacheRead | Count::StepOutput);
        self.set(
            count,
            if is_sum { known.saturating_add(value - before) } else { known.max(value) },
        );
    }

    pub(super) fn get(&self, count: Count) -> Option<u64> {
        self.0[count as usize]
    }

    /// Figures are running totals, so a later one replaces an earlier, and a missing one keeps it.
    pub(super) fn update(&mut self, later: &Self) {
        self.0.iter_mut().zip(later.0).for_each(|(value, later)| *value = later.or(*value));
    }

    fn sum(&self, counts: &[Count]) -> Option<u64> {
        counts.iter().filter_map(|&count| self.get(count)).reduce(u64::saturating_add)
    }

    fn stated_input(&self) -> Option<u64> {
        // LiteLLM sends both spellings of the same input.
        let input = self
            .sum(&[Count::Input, Count::CacheWrite, Count::CacheRead])
            .max(self.get(Count::Prompt));
        let input = input.max(self.sum(&[Count::StepInput, Count::StepCacheRead]));
        input.or_else(|| self.sum(&[Count::TimedCache, Count::TimedPrompt]))
    }

    fn stated_output(&self) -> Option<u64> {
        self.get(Count::Output).max(self.get(Count::StepOutput)).or(self.get(Count::TimedOutput))
    }

    pub(super) fn input(&self) -> Option<u64> {
        let rest = || self.get(Count::Total)?.checked_sub(self.stated_output().unwrap_or(0));
        self.stated_input().or_else(rest)
    }

    pub(super) fn cached(&self) -> u64 {
        let spellings = [Count::Cached, Count::CacheRead, Count::StepCacheRead, Count::TimedCache];
        spellings.into_iter().filter_map(|count| self.get(count)).max().unwrap_or(0)
    }

    /// Whatever the total has beyond the input is output.
    pub(super) fn output(&self) -> Option<u64> {
        let rest = self
            .get(Count::Total)
            .zip(self.stated_input())
            .map(|(all, input)| all.saturating_sub(input));
        self.stated_output().max(rest.filter(|&rest| rest > 0))
    }
}

/// What one JSON document says: a whole response, or one event of a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Facts {
    pub(super) is_known: bool,
    pub(super) counts: Counts,
    pub(super) choices: u64,
    /// The longest piece of new output. Not their sum, since some engines send it under two names.
    pub(super) text_bytes: u64,
}
