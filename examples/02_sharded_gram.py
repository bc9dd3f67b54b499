"""The Gram matrix XᵀX of scikit-learn's handwritten digits, with a stripe of the images on each rank.

mpirun -n 4 python examples/02_sharded_gram.py
"""

import numpy as np
from sklearn.datasets import load_digits

import distgemm as dg

images = load_digits().data  # 1797 images of 64 pixels

with dg.Context() as context:
    mine = np.array_split(images, context.size)[context.rank]
    stripes = dg.Sharded("k")  # the images are the product's inner axis
    options = dg.MatmulOptions(transpose_a=True)
    gram = dg.matmul(
        mine, mine, a_layout=stripes, b_layout=stripes, out_layout=dg.Root(), options=options, comm=context
    )
    if context.rank == 0:
        assert np.array_equal(gram, images.T @ images)
        eigenvalues = np.linalg.eigvalsh(gram)
        print(f"10 of 64 directions hold {eigenvalues[-10:].sum() / eigenvalues.sum():.1%} of the digits' energy")
