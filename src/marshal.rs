//! Writes Ruby's Marshal format, as far as counters and the routing table need it.

use smallvec::SmallVec;

/// One document. A container is its header, followed by as many values as the header announced.
pub struct Marshal<'a> {
    out: &'a mut Vec<u8>,
    /// The symbols written so far; a repeat is written as its index here.
    symbols: SmallVec<[&'static str; 8]>,
}

impl<'a> Marshal<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Marshal<'a> {
        out.extend([4, 8]);
        Marshal { out, symbols: SmallVec::new() }
    }

    pub fn integer(&mut self, value: i64) -> &mut Self {
        if (-(1 << 30)..1 << 30).contains(&value) {
            self.out.push(b'i');
            return self.packed(value);
        }
        let magnitude = value.unsigned_abs();
        let words = magnitude.ilog2() as usize / 16 + 1;
        self.out.push(b'l');
        self.header(if value < 0 { b'-' } else { b'+' }, words);
        self.out.extend(&magnitude.to_le_bytes()[..2 * words]);
        self
    }

    pub fn symbol(&mut self, name: &'static str) -> &mut Self {
        if let Some(index) = self.symbols.iter().position(|&known| known == name) {
            return self.header(b';', index);
        }
        self.symbols.push(name);
        self.header(b':', name.len()).out.extend(name.bytes());
        self
    }

    /// A string marked as UTF-8.
    pub fn string(&mut self, bytes: &[u8]) -> &mut Self {
        self.out.push(b'I');
        self.header(b'"', bytes.len()).out.extend(bytes);
        self.packed(1).symbol("E").out.push(b'T');
        self
    }

    pub fn array(&mut self, count: usize) -> &mut Self {
        self.header(b'[', count)
    }

    /// Keys and values follow in turn.
    pub fn hash(&mut self, count: usize) -> &mut Self {
        self.header(b'{', count)
    }

    /// A symbol and a value follow for each field.
    pub fn object(&mut self, class: &'static str, fields: usize) -> &mut Self {
        self.out.push(b'o');
        self.symbol(class).packed(fields as i64)
    }

    fn header(&mut self, mark: u8, count: usize) -> &mut Self {
        self.out.push(mark);
        self.packed(count as i64)
    }

    fn packed(&mut self, value: i64) -> &mut Self {
        if (-123..=122).contains(&value) {
            self.out.push((value + 5 * value.signum()) as u8);
        } else {
            let significant = if value < 0 { !value } else { value };
            let length = i64::from(significant.ilog2() / 8 + 1);
            self.out.push((length * value.signum()) as u8);
            self.out.extend(&value.to_le_bytes()[..length as usize]);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_take_the_form_that_ruby_gives_them() {
        let cases: [(i64, &[u8]); 15] = [
            (0, b"i\x00"),
            (122, b"i\x7f"),
            (123, b"i\x01\x7b"),
            (255, b"i\x01\xff"),
            (300, b"i\x02\x2c\x01"),
            (-123, b"i\x80"),
            (-129, b"i\xff\x7f"),
            (-256, b"i\xff\x00"),
            (-257, b"i\xfe\xff\xfe"),
            ((1 << 30) - 1, b"i\x04\xff\xff\xff\x3f"),
            (-(1 << 30), b"i\xfc\x00\x00\x00\xc0"),
            (1 << 30, b"l+\x07\x00\x00\x00\x40"),
            (-(1 << 30) - 1, b"l-\x07\x01\x00\x00\x40"),
            (1 << 32, b"l+\x08\x00\x00\x00\x00\x01\x00"),
            (i64::MIN, b"l-\x09\x00\x00\x00\x00\x00\x00\x00\x80"),
        ];
        for (value, expected) in cases {
            let mut out = Vec::new();
            Marshal::new(&mut out).integer(value);
            assert_eq!(&out[2..], expected, "{value}");
        }
    }
}
