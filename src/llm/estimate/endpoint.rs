//! What kind of work a request's path asks for.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Endpoint {
    /// Chat, completions, Messages, and any path that is not known.
    Generation,
    /// OpenAI's Responses, which has its own name for the bound on output.
    Responses,
    /// The model reads the input, and generates nothing.
    InputOnly,
    /// Only the tokenizer runs.
    TokenCount,
}

impl Endpoint {
    pub(super) fn of(path: &str) -> Self {
        match path.trim_end_matches('/').rsplit('/').next() {
            Some("responses") => Self::Responses,
            Some("embeddings" | "rerank") => Self::InputOnly,
            Some("count_tokens" | "input_tokens" | "tokenize") => Self::TokenCount,
            _ => Self::Generation,
        }
    }
}
