//! This crate beside its peers. Absolute times vary between machines, so the contenders of each
//! table take turns within one run, and each is given as a ratio to the first.
//!
//! `cargo bench --bench peers [-- TABLE...]`. `ROWS=fair` runs only the first row and those with that word.

mod contenders;
mod crowd;
mod load;
mod table;
mod wrk;

const TABLES: [(&str, fn()); 9] = [
    ("uncontended", load::uncontended),
    ("threads", load::two_threads),
    ("saturated", load::saturated),
    ("scale", load::scale),
    ("exits", crowd::exits),
    ("refusal", crowd::refusal),
    ("memory", load::memory),
    ("stalls", crowd::stalls),
    ("wrk", wrk::hello_world),
];

fn main() {
    let wanted: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in TABLES {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run();
        }
    }
}
