"""Conventional column names, in the form of `normalize_column_name` and in order of priority."""

import re


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


IMAGE = _split_words("""
    path filepath imagepath filename file image imgpath imagefilename imagefile imagename imgname fname
    filepaths filenames images img photo picture imageurl url imageid imgid imageindex idcode isicid
    sopinstanceuid name id uid
""")
# The first `PRIMARY_LABEL` match is used. Two `SECONDARY_LABEL` or `POSSIBLE_LABEL` matches are ambiguous.
PRIMARY_LABEL = ("label", "class", "labels")
SECONDARY_LABEL = _split_words("""
    target choice choices classes targets findinglabels classname labelname dx diagnosis groundtruth classid
    labelid
""")
# These names denote other image attributes about as often as they denote the label.
POSSIBLE_LABEL = _split_words("""
    tag tags categories findings finding categoryname category pathology disease benignmalignant grade level
    species breed defect categoryid y
""")
PLURAL_LABEL = ("labels", "tags", "classes", "targets", "categories", "findinglabels", "findings", "choices")
# The 0/1 column of a long-format table, which has one row per image and label.
PRESENCE_FLAG = ("present", "value", "confidence")
# Case-level ids take priority over `PATIENT_SUBGROUP`, so that all lesions of a patient share a group.
CASE = _split_words("""
    group groupid patientid patient mrn ptid pid patid subjectid subject participantid participant personid
    caseid case
""")
PATIENT_PATTERN = re.compile(r".*(patient|subj(ect)?|participant)(u?id|no|nr|num(ber)?|name|code|#)")
PATIENT_SUBGROUP = _split_words("""
    studyinstanceuid studyid examid lesionid lesion slideid slide specimenid seriesinstanceuid videoid video
    clipid clip casekey
""")
GROUP = (*CASE, *PATIENT_SUBGROUP)
SPLIT = ("split", "set", "subset", "partition", "dataset", "datasplit", "usage", "phase", "fold")
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "val")),
    "istest": ("train", "test"),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
}
# Image attributes that are not labels.
METADATA = _split_words("""
    age patientage ageapprox sex gender patientgender patientsex site hospital centre center source device
    scanner camera view viewposition frontallateral appa laterality modality localization width height date
    time createdat updatedat leadtime annotator annotationid index unnamed:0 kfold
    caption text xmin ymin xmax ymax
""")
REMARKS_PATTERN = re.compile(
    r".*(remark|comment|notes|bemerkung|anmerkung|kommentar|notiz|remarque|comentario|observacion|备注).*|note"
)
RECOGNIZED = frozenset(
    (*IMAGE, *PRIMARY_LABEL, *SECONDARY_LABEL, *POSSIBLE_LABEL, *GROUP, *SPLIT, *SPLIT_FLAGS)
)
