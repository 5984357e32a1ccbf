//! Where in a response's JSON its usage and its text are, in each API.

/// What a value is, going by its path. Arrays are passed through.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Root,
    /// Anthropic's `message` and the Responses API's `response`, as they come in a stream.
    Wrapper,
    Usage,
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
    /// All that rerankers report.
    Total,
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
            (Self::Root | Self::Wrapper, b"usage") => Self::Usage,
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

    pub(super) fn get(&self, count: Count) -> Option<u64> {
        self.0[count as usize]
    }

    /// Figures are running totals, so a later one replaces an earlier, and a missing one keeps it.
    pub(super) fn update(&mut self, later: &Self) {
        self.0.iter_mut().zip(later.0).for_each(|(value, later)| *value = later.or(*value));
    }

    pub(super) fn input(&self) -> Option<u64> {
        let sum = |counts: &[Count]| {
            counts.iter().filter_map(|&count| self.get(count)).reduce(u64::saturating_add)
        };
        // LiteLLM sends both spellings of the same input.
        let input =
            sum(&[Count::Input, Count::CacheWrite, Count::CacheRead]).max(self.get(Count::Prompt));
        input
            .or_else(|| sum(&[Count::TimedCache, Count::TimedPrompt]))
            .or_else(|| self.get(Count::Total).filter(|_| self.output().is_none()))
    }

    pub(super) fn cached(&self) -> u64 {
        let spellings = [Count::Cached, Count::CacheRead, Count::TimedCache];
        spellings.into_iter().filter_map(|count| self.get(count)).max().unwrap_or(0)
    }

    pub(super) fn output(&self) -> Option<u64> {
        self.get(Count::Output).or(self.get(Count::TimedOutput))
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
