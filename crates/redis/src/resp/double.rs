//! Doubles as Redis reads and writes them.

use rustc_apfloat::{Float, Round, ieee::Double};

/// The shortest digits that read back as `number`, with an exponent only if it is very large or very small.
pub fn format(number: f64) -> String {
    const LARGEST_INTEGER: f64 = (1u64 << 62) as f64;
    if !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    if number.fract() == 0.0 && number.abs() <= LARGEST_INTEGER {
        return if number == 0.0 { number.to_string() } else { (number as i64).to_string() };
    }
    let scientific = format!("{number:e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    let exponent: i32 = exponent.parse().unwrap_or(0);
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    let is_plain = match exponent - (digits - 1) {
        0.. => exponent < digits + 7,
        last_place => last_place > -7 || exponent.abs() < 4,
    };
    if is_plain { number.to_string() } else { format!("{mantissa}e{exponent:+}") }
}

/// As C's `strtod` reads it, but never NaN. A number that is too large becomes infinite.
pub fn parse_loosely(text: &[u8]) -> Option<f64> {
    let text = str::from_utf8(text).ok()?;
    text.parse().ok().filter(|number: &f64| !number.is_nan()).or_else(|| {
        let hex = text.to_ascii_lowercase();
        hex.strip_prefix(['+', '-']).unwrap_or(&hex).starts_with("0x").then_some(())?;
        let hex = if hex.contains('p') { hex } else { hex + "p0" };
        Some(f64::from_bits(Double::from_str_r(&hex, Round::NearestTiesToEven).ok()?.value.to_bits() as u64))
    })
}

/// The same, and `None` for a number that a double is too coarse for.
pub fn parse(text: &[u8]) -> Option<f64> {
    let mantissa = || text.iter().take_while(|byte| !b"eEpP".contains(byte));
    parse_loosely(text).filter(|&number| match number {
        0.0 => !mantissa().any(|digit| (b'1'..=b'9').contains(digit)),
        _ => number.is_finite() || !text.iter().any(u8::is_ascii_digit),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn doubles_print_as_redis_prints_them() {
        for text in [
            "1",
            "0",
            "-0",
            "-4611686018427387904",
            "-0.5",
            "0.1",
            "1e+30",
            "1.5e-10",
            "0.000001",
            "1e-7",
            "4503599627370496",
            "inf",
            "-inf",
        ] {
            assert_eq!(super::parse(text.as_bytes()).map(super::format).as_deref(), Some(text));
        }
        assert!(
            ["", " 1", "nan", "1e999", "1e-999", "1x"].iter().all(|it| super::parse(it.as_bytes()).is_none())
        );
    }
}
