//! The arithmetic of INCRBYFLOAT. Redis uses the x87's 80-bit floats, in which 0.1 + 0.2 prints as 0.3. They are
//! emulated here, so that every replica gets the same digits on any processor.

use num_bigint::BigUint;
use rustc_apfloat::{Float, Round, Status, ieee::X87DoubleExtended};

pub type Number = X87DoubleExtended;

pub const MAX_TEXT_BYTES: usize = 5119;
const DECIMALS: usize = 17;

pub fn parse(text: &[u8]) -> Option<Number> {
    let text = std::str::from_utf8(text)
        .ok()
        .filter(|text| (1..=MAX_TEXT_BYTES).contains(&text.len()))?
        .to_ascii_lowercase();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let text = match unsigned {
        "inf" | "infinity" => return Some(Number::INFINITY),
        hex if hex.starts_with("0x") && !hex.contains('p') => format!("{text}p0"),
        hex if hex.starts_with("0x") => text,
        // The standard parser decides what is well formed; the emulator is laxer.
        _ => text.parse::<f64>().ok().filter(|number| !number.is_nan()).map(|_| text)?,
    };
    let parsed = Number::from_str_r(&text, Round::NearestTiesToEven).ok()?;
    let out_of_range = parsed.status.contains(Status::OVERFLOW)
        || (parsed.status.contains(Status::UNDERFLOW) && parsed.value.is_zero());
    (!out_of_range).then_some(parsed.value)
}

/// A finite number to 17 decimal places, without trailing zeros.
pub fn format(number: Number) -> String {
    let bits = number.to_bits();
    let exponent = ((bits >> 64) as i32 & 0x7fff).max(1) - 16_383 - 63;
    let exact = BigUint::from(bits as u64) * 10u64.pow(DECIMALS as u32);
    let scaled = match u64::try_from(-exponent) {
        Ok(shift @ 1..) => {
            let floor = &exact >> shift;
            let is_tie = exact.trailing_zeros() == Some(shift - 1);
            let round_up = exact.bit(shift - 1) && (!is_tie || floor.bit(0));
            floor + u8::from(round_up)
        }
        _ => exact << exponent,
    };
    let digits = format!("{scaled:0>width$}", width = DECIMALS + 1);
    let (whole, fraction) = digits.split_at(digits.len() - DECIMALS);
    let sign = if number.is_negative() && scaled.bits() > 0 { "-" } else { "" };
    format!("{sign}{whole}.{}", fraction.trim_end_matches('0')).trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_print_as_redis_prints_them() {
        let sums = [
            ("0.1", "0.2", "0.3"),
            ("5.0e3", "2.0e2", "5200"),
            ("-1e-30", "0", "0"),
            ("0x10", "-16.5", "-0.5"),
        ];
        for (a, b, sum) in sums {
            assert_eq!(format((parse(a.as_bytes()).unwrap() + parse(b.as_bytes()).unwrap()).value), sum);
        }
        for bad in ["", " 1", "1 ", "nan", "1e", ".", "1e99999", "--1"] {
            assert!(parse(bad.as_bytes()).is_none(), "{bad:?}");
        }
    }
}
