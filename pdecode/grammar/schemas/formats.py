"""The formats that are enforced, as patterns that Python and llguidance read alike. They follow the RFCs' grammars."""

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"  # validators disagree about leap seconds


def _units(letters: str) -> str:
    """Numbers with some of these units, none of which is skipped."""
    runs = (letters[start:end] for start in range(3) for end in range(start + 1, 4))
    return f"(?:{'|'.join(''.join(f'[0-9]+{letter}' for letter in run) for run in runs)})"


_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"(?:{_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(5, -1, -1)), _GROUP, ""]
_BEFORE_GAP = ["", *(f"(?:(?:{_GROUP}:){{0,{count}}}{_GROUP})?" for count in range(7))]
_IPV6 = f"(?:(?:{_GROUP}:){{6}}{_LAST_TWO}|{'|'.join(map('::'.join, zip(_BEFORE_GAP, _AFTER_GAP)))})"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_NAME = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri(wide: str = "", relative: bool = False) -> str:
    """An IRI also takes `wide` characters, and a reference may be `relative`."""

    def char(more: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={wide}{more}-]|%{_HEX}{{2}})"

    host = rf"//(?:{char(':')}*@)?(?:\[{_IPV6}\]|{char('')}*)(?::[0-9]*)?(?:/{char(':@/')}*)?"
    path, end = f"{char(':@')}{char(':@/')}*", rf"(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"
    whole = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{host}|/?(?:{path})?)"
    return f"(?:{whole}|{host}|/(?:{path})?|(?:{char('@')}+(?:/{char(':@/')}*)?)?){end}" if relative else whole + end


_WIDE = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_VARIABLE = rf"(?:[a-zA-Z0-9_]|%{_HEX}{{2}})(?:\.?(?:[a-zA-Z0-9_]|%{_HEX}{{2}}))*(?::[1-9][0-9]{{0,3}}|\*)?"
_TEMPLATE = rf"(?:%{_HEX}{{2}}|[!#$&-;=?-\[\]_a-z~{_WIDE}]|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_NAME}(?:\.{_NAME})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **{f"{kind}ri": _uri(wide) for kind, wide in (("u", ""), ("i", _WIDE))},
    **{f"{kind}ri-reference": _uri(wide, True) for kind, wide in (("u", ""), ("i", _WIDE))},
    "uri-template": _TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "uuid": _uuid(_HEX, _HEX),
    # Pydantic's own
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}
_PATTERNS |= {f"idn-{name}": _PATTERNS[name] for name in ("email", "hostname")}  # only those in ASCII
FORMATS = {name: f"^(?:{pattern})$" for name, pattern in _PATTERNS.items()}
ANY_TEXT = {"path", "file-path", "directory-path", "binary", "password", "string", "text", "textarea"}
