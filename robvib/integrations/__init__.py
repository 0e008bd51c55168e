"""robvib's searches as attack classes of AutoAttack, torchattacks, ART and Foolbox.

Each toolkit's module translates that toolkit's conventions, and imports no other toolkit. All use
`base.AttackBase`, which runs the search of `robvib.audit` and keeps its analysis of the model in an
`analysis_cache.AnalysisCache`.
"""

from robvib.utils.errors import AuditWarning

__all__ = ["AuditWarning"]
