//! A HyperLogLog in the string form that Redis uses, with the same hash and the same estimate.
//!
//! After a header of 16 bytes come 16,384 registers: six bits each or, while most are zero, in runs.

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
/// The bits of a hash that are left after its register's index.
const RANK_BITS: usize = 64 - INDEX_BITS as usize;
const HEADER_BYTES: usize = 16;
const DENSE_MAGIC: &[u8] = b"HYLL\0";
const DENSE_BYTES: usize = HEADER_BYTES + REGISTERS * 6 / 8;
/// No string that is longer is one.
pub const MAX_BYTES: usize = HEADER_BYTES + 2 * REGISTERS;
const MAX_SPARSE_BYTES: usize = 3000;
const MAX_SPARSE_VALUE: u8 = 32;
/// In the header's last byte: the count that the header has is out of date.
const STALE: u8 = 0x80;

pub struct HyperLogLog {
    pub registers: Vec<u8>,
    is_dense: bool,
}

pub enum Flaw {
    NotOne,
    Corrupt,
}

impl Default for HyperLogLog {
    fn default() -> Self {
        Self { registers: vec![0; REGISTERS], is_dense: false }
    }
}

impl HyperLogLog {
    pub fn decode(text: &[u8]) -> Result<Self, Flaw> {
        let (header, mut body) = text.split_at_checked(HEADER_BYTES).ok_or(Flaw::NotOne)?;
        let mut registers = Vec::with_capacity(REGISTERS);
        match &header[..5] {
            DENSE_MAGIC if text.len() == DENSE_BYTES => {
                body.as_chunks().0.iter().for_each(|&packed| registers.extend(unpack(packed)));
            }
            b"HYLL\x01" => {
                while let Some(&code) = body.split_off_first().filter(|_| registers.len() <= REGISTERS) {
                    let (value, run) = match code {
                        0x00..0x40 => (0, code.into()),
                        0x40..0x80 => (
                            0,
                            u16::from_be_bytes([code & 63, *body.split_off_first().ok_or(Flaw::Corrupt)?]),
                        ),
                        _ => ((code >> 2 & 31) + 1, (code & 3).into()),
                    };
                    registers.resize(registers.len() + usize::from(run) + 1, value);
                }
            }
            _ => return Err(Flaw::NotOne),
        }
        (registers.len() == REGISTERS)
            .then_some(Self { registers, is_dense: header[4] == 0 })
            .ok_or(Flaw::Corrupt)
    }

    pub fn encode(&self) -> Vec<u8> {
        let header = |is_sparse: bool| [&b"HYLL"[..], &[is_sparse.into()], &[0; 10], &[STALE]].concat();
        if !self.is_dense && self.registers.iter().all(|&value| value <= MAX_SPARSE_VALUE) {
            let mut text = header(true);
            for run in self.registers.chunk_by(u8::eq) {
                match (run[0], run.len() - 1) {
                    (0, more @ ..64) => text.push(more as u8),
                    (0, more) => text.extend((0x4000 | more as u16).to_be_bytes()),
                    (value, _) => {
                        text.extend(run.chunks(4).map(|it| 0x80 | (value - 1) << 2 | (it.len() as u8 - 1)))
                    }
                }
            }
            if text.len() <= MAX_SPARSE_BYTES {
                return text;
            }
        }
        let mut text = header(false);
        for four in self.registers.as_chunks::<4>().0 {
            text.extend(
                &four.iter().rev().fold(0, |bits, &value| bits << 6 | u32::from(value)).to_le_bytes()[..3],
            );
        }
        text
    }

    /// Tells whether that changed it.
    pub fn add(&mut self, element: &[u8]) -> bool {
        let (index, rank) = place_of(element);
        let register = &mut self.registers[index];
        std::mem::replace(register, rank.max(*register)) < rank
    }

    pub fn merge(&mut self, other: &Self) {
        self.registers.iter_mut().zip(&other.registers).for_each(|(ours, theirs)| *ours = *theirs.max(ours));
        self.is_dense |= other.is_dense;
    }

    /// The improved estimator of Otmar Ertl, "New cardinality estimation algorithms for HyperLogLog sketches" (2017).
    pub fn count(&self) -> u64 {
        // Neighbours often have the same value. Eight of them use eight counters, so none waits for the one before.
        let mut histogram = [[0_u16; 8]; 64];
        for eight in self.registers.as_chunks::<8>().0 {
            eight.iter().enumerate().for_each(|(lane, value)| histogram[usize::from(value & 63)][lane] += 1);
        }
        let (histogram, all) =
            (histogram.map(|lanes| f64::from(lanes.iter().sum::<u16>())), REGISTERS as f64);
        let highest = all * tau((all - histogram[RANK_BITS + 1]) / all);
        let sum = histogram[1..=RANK_BITS].iter().rev().fold(highest, |sum, count| (sum + count) * 0.5);
        (0.5 / std::f64::consts::LN_2 * all * all / (sum + all * sigma(histogram[0] / all))).round() as u64
    }
}

/// The element's register, and the least that this must then hold.
fn place_of(element: &[u8]) -> (usize, u8) {
    let hash = murmur(element);
    (hash as usize % REGISTERS, (hash >> INDEX_BITS | 1 << RANK_BITS).trailing_zeros() as u8 + 1)
}

/// Whether `text` is a dense one that adding `element` would not change. That is the usual case, and needs no decoding.
pub fn has_counted(text: &[u8], element: &[u8]) -> bool {
    let (index, rank) = place_of(element);
    let is_dense = text.starts_with(DENSE_MAGIC) && text.len() == DENSE_BYTES;
    is_dense && unpack(text[HEADER_BYTES..].as_chunks().0[index / 4])[index % 4] >= rank
}

/// Four registers of a dense one.
fn unpack([a, b, c]: [u8; 3]) -> [u8; 4] {
    [0, 6, 12, 18].map(|shift| (u32::from_le_bytes([a, b, c, 0]) >> shift) as u8 & 63)
}

/// Adds terms until they no longer change the sum.
fn converge(mut sum: f64, mut term: impl FnMut() -> f64) -> f64 {
    loop {
        let next = sum + term();
        if std::mem::replace(&mut sum, next) == next {
            return sum;
        }
    }
}

fn sigma(mut x: f64) -> f64 {
    let mut weight = 0.5;
    converge(x, || {
        (x, weight) = (x * x, weight * 2.0);
        x * weight
    })
}

fn tau(mut x: f64) -> f64 {
    let mut weight = 1.0;
    let sum = converge(1.0 - x, || {
        (x, weight) = (x.sqrt(), weight * 0.5);
        -(1.0 - x).powi(2) * weight
    });
    sum / 3.0
}

/// MurmurHash64A, with Redis's seed.
fn murmur(bytes: &[u8]) -> u64 {
    const FACTOR: u64 = 0xc6a4_a793_5bd1_e995;
    let mix = |bits: u64| bits ^ bits >> 47;
    let (words, rest) = bytes.as_chunks();
    let mut hash = 0xadc8_3b19 ^ (bytes.len() as u64).wrapping_mul(FACTOR);
    for word in words {
        hash = (hash ^ mix(u64::from_le_bytes(*word).wrapping_mul(FACTOR)).wrapping_mul(FACTOR))
            .wrapping_mul(FACTOR);
    }
    if !rest.is_empty() {
        hash = (hash ^ rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
            .wrapping_mul(FACTOR);
    }
    mix(mix(hash).wrapping_mul(FACTOR))
}

#[test]
fn it_survives_each_form_and_estimates_within_three_standard_errors() {
    let mut sketch = HyperLogLog::default();
    for count in 0..=100_000u64 {
        if [0, 1, 100, 1000, 3000, 100_000].contains(&count) {
            let text = sketch.encode();
            assert_eq!(text.len() == DENSE_BYTES, count >= 3000);
            assert!(HyperLogLog::decode(&text).is_ok_and(|it| it.registers == sketch.registers));
            assert!(sketch.count().abs_diff(count) <= count / 41, "{} for {count}", sketch.count());
        }
        sketch.add(count.to_string().as_bytes());
    }
}

#[test]
fn an_element_has_been_counted_exactly_if_adding_it_to_a_dense_one_changes_nothing() {
    let mut sketch = HyperLogLog::default();
    sketch.add(b"a");
    assert!(!has_counted(&sketch.encode(), b"a") && !has_counted(DENSE_MAGIC, b"a"));
    (0..20_000_u32).for_each(|number| _ = sketch.add(&number.to_be_bytes()));
    let (text, mut answers) = (sketch.encode(), [0; 2]);
    for element in (19_900..20_400_u32).map(u32::to_be_bytes) {
        let is_counted = !HyperLogLog { registers: sketch.registers.clone(), ..sketch }.add(&element);
        assert_eq!(has_counted(&text, &element), is_counted);
        answers[usize::from(is_counted)] += 1;
    }
    assert!(answers.iter().all(|&count| count > 100), "{answers:?}");
}
