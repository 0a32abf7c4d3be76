"""Whisper's languages. Engines take their codes, and many apps send their names."""

import re

_TABLE = """
af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian
bn=bengali bo=tibetan br=breton bs=bosnian ca=catalan cs=czech cy=welsh da=danish de=german
el=greek en=english es=spanish et=estonian eu=basque fa=persian fi=finnish fo=faroese fr=french
gl=galician gu=gujarati ha=hausa haw=hawaiian he=hebrew hi=hindi hr=croatian ht=haitian_creole
hu=hungarian hy=armenian id=indonesian is=icelandic it=italian ja=japanese jw=javanese ka=georgian
kk=kazakh km=khmer kn=kannada ko=korean la=latin lb=luxembourgish ln=lingala lo=lao lt=lithuanian
lv=latvian mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay
mt=maltese my=myanmar ne=nepali nl=dutch nn=nynorsk no=norwegian oc=occitan pa=punjabi pl=polish
ps=pashto pt=portuguese ro=romanian ru=russian sa=sanskrit sd=sindhi si=sinhala sk=slovak
sl=slovenian sn=shona so=somali sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili ta=tamil
te=telugu tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu uz=uzbek
vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese
zh=mandarin my=burmese nl=flemish fa=farsi tl=filipino no=nb he=iw tl=fil
"""
_CODES = {name: code for code, name in (pair.split("=") for pair in _TABLE.split())}


def language_code(given: str) -> str:
    """From a code, a locale such as en-US, or an English name. The engine judges anything else."""
    name = given.strip().lower().replace(" ", "_")
    first = re.split("[-_]", name)[0]
    return _CODES.get(name) or _CODES.get(first, first)
