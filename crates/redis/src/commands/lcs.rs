//! LCS: the longest common subsequence of two strings.

use bytes::Bytes;

use super::args::{SYNTAX, integer, word};
use crate::{
    data::{Keyspace, Result, refuse},
    limits::max_string_bytes,
    resp::Reply,
};

pub fn lcs(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let entries = [space.entry(&args[1])?, space.entry(&args[2])?];
    if entries.iter().any(|entry| entry.text_len().is_err()) {
        return refuse("ERR The specified keys must contain string values");
    }
    let (mut wants_length, mut wants_places, mut with_lengths, mut shortest) = (false, false, false, 0);
    let mut options = args[3..].iter();
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "len" => wants_length = true,
            "idx" => wants_places = true,
            "withmatchlen" => with_lengths = true,
            "minmatchlen" => shortest = integer(options.next().ok_or(SYNTAX)?)?.max(0) as usize,
            _ => return refuse(SYNTAX),
        }
    }
    if wants_length && wants_places {
        return refuse("ERR If you want both the length and indexes, please just use IDX.");
    }
    let (a, b) = (space.text(&entries[0])?.unwrap_or_default(), space.text(&entries[1])?.unwrap_or_default());
    if (a.len() + 1) * (b.len() + 1) * size_of::<u32>() > max_string_bytes(space.level()) {
        return refuse("ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len");
    }
    space.spend((a.len() * b.len()) as u64 >> 10)?;
    let pairs = common_places(&a, &b);
    if wants_length {
        return Ok(pairs.len().into());
    }
    if !wants_places {
        return Ok(Bytes::from_iter(pairs.iter().rev().map(|&(in_a, _)| a[in_a])).into());
    }
    let runs = pairs.chunk_by(|later, earlier| (earlier.0 + 1, earlier.1 + 1) == *later);
    let matches = runs.filter(|run| run.len() >= shortest).map(|run| {
        let (last, first) = (run[0], run[run.len() - 1]);
        let ranges = [Reply::array([first.0, last.0]), Reply::array([first.1, last.1])];
        Reply::array(ranges.into_iter().chain(with_lengths.then(|| run.len().into())))
    });
    Ok(Reply::map([("matches", Reply::array(matches)), ("len", pairs.len().into())]))
}

/// Where each byte of the subsequence is in both strings, from the last to the first.
fn common_places(a: &[u8], b: &[u8]) -> Vec<(usize, usize)> {
    // The lengths for one prefix of `a` and each prefix of `b`. Only one bit of each is needed later: whether the
    // subsequence is longer without the last byte of `a` than without that of `b`.
    let mut lengths = vec![0_u32; b.len() + 1];
    let mut skips_a = vec![0_u8; (a.len() * b.len()).div_ceil(8)];
    for (i, &byte) in a.iter().enumerate() {
        let mut diagonal = 0;
        for (j, &other) in b.iter().enumerate() {
            let (at, without_a, without_b) = (i * b.len() + j, lengths[j + 1], lengths[j]);
            skips_a[at / 8] |= u8::from(without_a > without_b) << (at % 8);
            lengths[j + 1] = if byte == other { diagonal + 1 } else { without_a.max(without_b) };
            diagonal = without_a;
        }
    }
    let (mut i, mut j, mut pairs) = (a.len(), b.len(), Vec::new());
    while i > 0 && j > 0 {
        let at = (i - 1) * b.len() + j - 1;
        if a[i - 1] == b[j - 1] {
            (i, j) = (i - 1, j - 1);
            pairs.push((i, j));
        } else if skips_a[at / 8] >> (at % 8) & 1 == 1 {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    pairs
}
