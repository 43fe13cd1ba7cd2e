//! Cuts a state into chunks. The rows' keys decide where the cuts fall, so a write changes only the chunk that it is in,
//! and every replica makes the same cuts.

use std::{io, iter};

use ring::digest::{Context, SHA256};
use shardwright_replica::{View, backup::rows_of};
use xxhash_rust::xxh3::xxh3_64;

use crate::{names::Chunk, objects::Items};

const MEAN_BYTES: u64 = 512 << 10;
const MAX_BYTES: u64 = 8 * MEAN_BYTES;

/// Each chunk of `view`, with the name that it would have in a base of this `time`.
pub(crate) fn chunks_of(view: View, time: u64) -> impl Iterator<Item = io::Result<(Chunk, Items)>> + Send {
    let (mut batches, mut rows) = (rows_of(view), Vec::new().into_iter());
    iter::from_fn(move || {
        let (mut items, mut bytes, mut hash) = (Vec::new(), 0, Context::new(&SHA256));
        loop {
            let Some((key, value)) = rows.next() else {
                match batches.next() {
                    Some(Ok(batch)) => rows = batch.into_iter(),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
                continue;
            };
            // Rounded, so that a value which changes its length a little rarely moves a cut.
            let weight = ((key.len() + value.len()) as u64).next_power_of_two();
            let is_last = xxh3_64(&key) % MEAN_BYTES < weight;
            for part in [key, value] {
                hash.update(&(part.len() as u64).to_be_bytes());
                hash.update(&part);
                bytes += part.len() as u64;
                items.push(part);
            }
            if is_last || bytes >= MAX_BYTES {
                break;
            }
        }
        let digest = hash.finish();
        let [high, low] = [0, 1].map(|word| u64::from_be_bytes(digest.as_ref().as_chunks().0[word]));
        (!items.is_empty()).then_some(Ok((Chunk { time, high, low }, Items { items })))
    })
}
