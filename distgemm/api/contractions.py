from distgemm.api.products import Plan
from distgemm.runtime.arguments import Keywords
from distgemm.layout.layouts import Replicated
from distgemm.problem.subscripts import parse
from distgemm.problem.pairing import only_product
from distgemm.problem.options import MatmulOptions

def plan_contraction(settings, arrays, alpha, beta, comm):
    layouts = settings.a_layout, settings.b_layout, settings.c_layout, settings.out_layout
    keywords = Keywords(*layouts, settings.options, "auto", contraction=settings.contraction)
    return Plan(comm, keywords, (*(arrays.get(role) for role in ("a", "b", "c", "out")), None, None, None, None), alpha, beta, None)

def plan_einsum(s, a, b, out=None, options=MatmulOptions(), alpha=1, beta=0):
    R=Replicated()
    k = Keywords(R,R,R,R, options, "auto", contraction=only_product(parse(s,(a.ndim,b.ndim))))
    return Plan(None, k, (a,b,None,out,None,None,None,None), alpha, None, None)
