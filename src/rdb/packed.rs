//! The layouts in which a small collection is one string: listpacks, the ziplists before them, and sets of integers.
//!
//! Each function shows every element as text, and gives `None` if the bytes are not sound.

/// A count of this many means that there are too many to count.
const UNCOUNTED: u16 = u16::MAX;
const END: u8 = 0xff;

enum PackedElement<'a> {
    Bytes(&'a [u8]),
    Number(i64),
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn bytes(&mut self, len: impl TryInto<usize>) -> Option<PackedElement<'a>> {
        self.0.split_off(..len.try_into().ok()?).map(PackedElement::Bytes)
    }

    /// A signed little-endian number of up to eight bytes.
    fn number(&mut self, width: usize) -> Option<PackedElement<'a>> {
        let mut bytes = [0; 8];
        bytes[8 - width..].copy_from_slice(self.0.split_off(..width)?);
        Some(PackedElement::Number(i64::from_le_bytes(bytes) >> (64 - 8 * width)))
    }

    fn listpack_element(&mut self) -> Option<PackedElement<'a>> {
        let before = self.0.len();
        let element = match self.byte()? {
            small @ ..0x80 => PackedElement::Number(small.into()),
            first @ 0x80..0xc0 => self.bytes(first & 0x3f)?,
            first @ 0xc0..0xe0 => PackedElement::Number((i16::from_be_bytes([first, self.byte()?]) << 3 >> 3).into()),
            first @ 0xe0..0xf0 => self.byte().and_then(|low| self.bytes(u16::from_be_bytes([first & 0x0f, low])))?,
            0xf0 => self.array().and_then(|len| self.bytes(u32::from_le_bytes(len)))?,
            first @ 0xf1..=0xf4 => self.number([2, 3, 4, 8][usize::from(first - 0xf1)])?,
            _ => return None,
        };
        // Its length follows, seven bits a byte, for walking backwards. Some releases start a few lengths with a zero.
        let len = before - self.0.len();
        let width = len.ilog2() as usize / 7 + 1 + usize::from(self.0.first() == Some(&0));
        let repeated = self.0.split_off(..width)?.iter().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
        (repeated == len).then_some(element)
    }

    fn ziplist_element(&mut self) -> Option<PackedElement<'a>> {
        // The length of the element before, in one byte or in five.
        if self.byte()? == 0xfe {
            self.array::<4>()?;
        }
        match self.byte()? {
            len @ ..0x40 => self.bytes(len),
            first @ 0x40..0x80 => self.byte().and_then(|low| self.bytes(u16::from_be_bytes([first & 0x3f, low]))),
            0x80 => self.array().and_then(|len| self.bytes(u32::from_be_bytes(len))),
            0xfe => self.number(1),
            0xc0 => self.number(2),
            0xf0 => self.number(3),
            0xd0 => self.number(4),
            0xe0 => self.number(8),
            small @ 0xf1..=0xfd => Some(PackedElement::Number((small - 0xf1).into())),
            _ => None,
        }
    }
}

pub type Visit<'v> = &'v mut dyn FnMut(&[u8]) -> Option<()>;
pub type Layout = fn(&[u8], Visit) -> Option<()>;

fn show(element: PackedElement, visit: Visit) -> Option<()> {
    match element {
        PackedElement::Bytes(bytes) => visit(bytes),
        PackedElement::Number(number) => visit(itoa::Buffer::new().format(number).as_bytes()),
    }
}

/// Both lists start with their size, then `gap` bytes, and then their count.
fn walk<'a>(
    bytes: &'a [u8],
    gap: usize,
    next: impl Fn(&mut Cursor<'a>) -> Option<PackedElement<'a>>,
    visit: Visit,
) -> Option<()> {
    let mut cursor = Cursor(bytes.strip_suffix(&[END])?);
    let size = u32::from_le_bytes(cursor.array()?);
    cursor.bytes(gap)?;
    let (stated, mut count) = (u16::from_le_bytes(cursor.array()?), 0);
    while !cursor.0.is_empty() {
        show(next(&mut cursor)?, visit)?;
        count += 1;
    }
    (size as usize == bytes.len() && (stated == UNCOUNTED || usize::from(stated) == count)).then_some(())
}

pub fn listpack(bytes: &[u8], visit: Visit) -> Option<()> {
    walk(bytes, 0, Cursor::listpack_element, visit)
}

pub fn ziplist(bytes: &[u8], visit: Visit) -> Option<()> {
    walk(bytes, 4, Cursor::ziplist_element, visit)
}

pub fn intset(bytes: &[u8], visit: Visit) -> Option<()> {
    let mut cursor = Cursor(bytes);
    let width = Some(u32::from_le_bytes(cursor.array()?)).filter(|width| [2, 4, 8].contains(width))?;
    for _ in 0..u32::from_le_bytes(cursor.array()?) {
        show(cursor.number(width as usize)?, visit)?;
    }
    cursor.0.is_empty().then_some(())
}
